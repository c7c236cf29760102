# Every weight trains, with the optimizer's moments in a low-rank subspace of its gradient.
name: galore
