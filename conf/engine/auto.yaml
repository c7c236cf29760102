# ddp if the model and its optimizer fit on one device, else fsdp.
name: auto
