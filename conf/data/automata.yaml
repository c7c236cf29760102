# Token ids: histories of random cellular automata. The keys are under data.automata.
path: generated:automata
