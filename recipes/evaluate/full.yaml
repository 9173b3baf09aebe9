# Every attack and rival that a small machine can hold. It takes many hours on a CPU, and can be stopped and run again.
texts: 500
tokens: 200
full_length: true
lengths: [32, 48, 64, 96, 128]
samplings: [plain, chat, greedy]
baselines: [kgw, gaussmark, exp, its, synthid, no-ft]
attacks:
  [
    "substitute:0.1", "substitute:0.2", "substitute:0.5", "delete:0.2", "insert:0.2", "truncate:0.5", "dilute:0.75",
    "lowercase:1", "uppercase:1", "spacing:0.5", "lookalike:0.5", "invisible:0.5",
    "flan-t5:1", "flan-t5:1.5", "bart:1", "bart:2",
    "quantize:8", "quantize:4", "prune:0.3", "noise:0.1", "merge:0.5", "finetune:500",
    "restore:each-block", "restore:each-kind", "restore:last-3",
  ]
