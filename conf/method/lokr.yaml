# LoKr: an update that is the Kronecker product of two small matrices.
name: peft
type: lokr
