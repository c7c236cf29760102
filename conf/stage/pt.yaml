# Next-token loss on documents, packed into blocks.
name: pt
