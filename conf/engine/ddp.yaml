# Every process holds the whole model.
name: ddp
