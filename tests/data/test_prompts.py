from trl_watermark.data.corpus import corpus_prompts
from trl_watermark.data.prompts import built_in_prompts, built_in_training_prompts, encode_prompts
from trl_watermark.data.questions import built_in_questions


def test_the_built_in_questions_are_distinct_and_split():
    questions, training, held_out = (built_in_questions(split) for split in (None, "train", "held_out"))
    assert len(set(questions)) == len(questions) > 1500 and len(held_out) >= 512
    assert sorted(training + held_out) == sorted(questions)
    assert not [question for question in questions if set(question) & set("{}|")]


def test_a_chat_model_is_asked_questions(tokenizer):
    held_out = built_in_prompts("held_out", tokenizer, 2, is_chat=True)
    assert held_out[0].content == [{"role": "user", "content": built_in_questions("held_out")[0]}]
    assert [prompt.text for prompt in built_in_training_prompts(held_out, tokenizer)] == built_in_questions("train")


def test_a_run_that_began_on_speeches_resumes_on_them(tokenizer, monkeypatch):
    monkeypatch.setattr("trl_watermark.data.prompts.corpus_prompts", lambda split: corpus_prompts(split)[:3])
    held_out, training = (
        [f'Write a speech that begins "{text}".' for text in corpus_prompts(split)[:3]]
        for split in ("held_out", "train")
    )
    prompts = built_in_training_prompts(encode_prompts(held_out, tokenizer, 50, as_chat=True), tokenizer)
    assert [prompt.content for prompt in prompts] == [[{"role": "user", "content": text}] for text in training]
