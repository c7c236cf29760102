# For stage=embed.
name: sentence-transformers/all-MiniLM-L6-v2
