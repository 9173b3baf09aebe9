# The paper's sections 5.3 and 5.4. DIPPER has 11B parameters. Neither paraphraser has been run.
texts: 1000
samplings: [plain]
tune_to: kl
baselines: [kgw, exp, its]
attacks:
  [
    "substitute:0.1", "substitute:0.2", "substitute:0.5",
    "pegasus:1", "pegasus:1.5", "pegasus:2", "dipper:20", "dipper:40", "dipper:60",
  ]
