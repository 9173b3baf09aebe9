# Detection under edits to the text and to the weights. It takes hours on a CPU.
texts: 500
samplings: [plain]
tune_to: kl
unmarked_texts: 128
tokens: 200
full_length: true
lengths: [96, 128]
other_models: []
attacks:
  [
    "substitute:0.2", "substitute:0.5", "lowercase:1", "spacing:0.5", "lookalike:0.5", "invisible:0.5", "flan-t5:1",
    "finetune:500", "merge:0.5", "quantize:4",
  ]
