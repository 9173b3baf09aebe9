# The paper's detector, with a head that the key seeds.
detector: classifier
check_texts: 32
check_tokens: 200
