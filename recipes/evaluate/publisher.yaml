# Answers as people get them, against the two rivals at the same harm. Add --task and --judge.
texts: 300
tokens: 200
lengths: [50, 100, 150, 200]
samplings: [chat, greedy]
baselines: [kgw, gaussmark]
attacks: []
