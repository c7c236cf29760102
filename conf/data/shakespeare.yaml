# Running text: Tiny Shakespeare, from Andrej Karpathy's char-rnn.
path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
