# Documents: TinyChat, a dialogue on each line.
path: starhopp3r/TinyChat
files: [tinychat.txt]
text_unit: line
document_end: newline
