# Embeddings of texts, by a contrastive, triplet or ranking loss.
name: embed
