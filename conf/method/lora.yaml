# Low-rank adapters on frozen weights. Set method.rank, alpha, dropout and target.
name: lora
