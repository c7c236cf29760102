# A reward model, from pairs of a chosen and a rejected reply.
name: rm
