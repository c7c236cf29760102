# Orthogonalised momentum for the matrices inside the model, and AdamW for the rest.
name: muon
