# Does pretraining on cellular automata help on Shakespeare? Every arm starts with a new embedding and head.
#   harness sweep automata text:data.path=input.txt
params:
  experiment: shakespeare_char
  seed: 0,1,2
steps:
  automata:
    params:
      data: automata
      data.eval_fraction: 0
      data.hold_out: random
      data.automata.kind: neural_totalistic
      data.automata.states: 3
      data.automata.grid: 6 # a frame is 11 tokens, so the context holds nearly six
      data.automata.stride: 1
      model.tokenizer: ids
      model.vocab_size: 84
      eval.samples.prompts: []
      eval.max_new_tokens: 256
  text:
    params: {model.name: "${run:automata}", model.tokenizer: char}
    arms:
      scratch: {model.transfer.backbone_alpha: 0} # none of what was learnt
      pretrained: {model.transfer.backbone_alpha: 1}
      rescaled: {model.transfer.match_rms: true}
