# GPT-2's token ids: OpenWebText. All the files that data.files matches are downloaded.
path: chanind/openwebtext-gpt2
files: ["*train*.parquet"]
