"""The loss lies on exactly the answers that a record asks to learn, under any chat template."""

import json
import random

import numpy as np
import pytest

from ds_train.data.records.chat import Chat
from ds_train.data.records.conversations import read_conversation
from ds_train.data.records.tokenizers import CHATML, add_tokens, open_tokenizer
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.recipe.family_schema import BUILTIN_TOKENIZER, ChatSection
from tests.helpers import build_family
from tests.text_helpers import first_epoch, source, write_jsonl

END, START = "<|im_end|>", "<|im_start|>"
OPEN = "{% if add_generation_prompt %}[assistant]{% endif %}"
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
# Each has a habit of some published templates, and is listed with what ends its answers.
TEMPLATES = {
    "chatml": (CHATML, END + "\n"),
    "dated": ("{{ strftime_now('%d %b %Y') }}" + TURNS + OPEN, END),
    "without a generation prompt": (TURNS, END),
    "with a trailer": (
        TURNS + "{% if not add_generation_prompt %}<|im_start|>{% endif %}" + OPEN,
        END,
    ),
    "thinks in the last answer": (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}"
        "<think></think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]<think></think>{% endif %}",
        END,
    ),
    "takes parts": (
        "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}{{ p.text }}{% endfor %}"
        "<|im_end|>{% endfor %}" + OPEN,
        END,
    ),
    "moves the system message": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "[INST]{{ system if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
        END,
    ),
}
CALL = {"type": "function", "function": {"name": "forecast", "arguments": '{"city": "Oslo"}'}}
SPELLED_CALL = '<tool_call>{"name": "forecast", "arguments": {"city": "Oslo"}}</tool_call>'


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat_with(template=CHATML, **settings):
    tokenizer = open_tokenizer("model.tokenizer", BUILTIN_TOKENIZER)
    add_tokens(tokenizer, [START, END])
    tokenizer.chat_template = template
    return Chat(tokenizer, ChatSection(**settings))


def labelled(record, chat=None, last_only=False):
    """The whole text, and each run of supervised tokens."""
    chat = chat or chat_with()
    content = record if isinstance(record, str) else json.dumps(record)
    messages = read_conversation({"json": content.encode()}, chat.settings, 0)
    ids, supervised = chat.fitted(chat.tokenize(messages, last_only))
    runs = np.flatnonzero(np.diff(supervised, prepend=False, append=False)).reshape(-1, 2)
    decode = chat.tokenizer.decode
    return decode(ids), [decode(ids[start:stop]) for start, stop in runs], ids.tolist()


def learned(record, chat=None):
    return [run.removesuffix(END + "\n") for run in labelled(record, chat)[1]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_on_each_learned_answer_and_its_end_token(name):
    (template, ending), rng = TEMPLATES[name], random.Random(name)
    chat = chat_with(template)
    end_id = chat.tokenizer.convert_tokens_to_ids(END)
    words = [
        "a",
        "b",
        "é猫",
        "a b",
        "a\nb",
        END,
        START,
        "<image>",
        "[assistant]",
        "{{ 1 }}",
        "1.50",
    ]

    def text():
        return "".join(rng.choices(words, k=rng.randint(1, 3)))

    for _ in range(40):
        messages = [say("system", "Be brief.")] * (rng.random() < 0.3)
        for is_learned in [*(rng.random() < 0.6 for _ in range(rng.randrange(3))), True]:
            messages += [say("user", text()), say("assistant", text(), loss=is_learned)]
        wanted = [m["content"] + ending for m in messages if m.get("loss")]
        whole, runs, ids = labelled({"messages": messages}, chat)
        assert runs == wanted and all(m["content"] in whole for m in messages)
        num_ends = sum(m["role"] == "assistant" or "[INST]" not in template for m in messages)
        assert ids.count(end_id) == num_ends, "a typed end token stays text"
        assert labelled({"messages": messages}, chat, last_only=True)[1] == wanted[-1:]


def test_a_template_gets_the_same_date_on_any_day():
    record = {"question": "Q", "answer": "A"}
    assert labelled(record, chat_with(TEMPLATES["dated"][0]))[0].startswith("01 Jan 2025[user]")


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"train": False}, {"weight": 0}, {"loss_weight": 0.0}, {"loss": "False"}],
)
def test_an_answer_marked_as_context_is_seen_and_not_learned(mark):
    turns = [say("user", "2+2?"), say("assistant", "Five", **mark), say("user", "Again")]
    whole, runs, _ = labelled({"messages": [*turns, say("assistant", "Four")]})
    assert "Five" in whole and runs == [f"Four{END}\n"]


@pytest.mark.parametrize("completion", ["Four", [say("assistant", "Four")]])
def test_answers_inside_a_prompt_are_context(completion):
    prompt = [say("user", "2+2?"), say("assistant", "Five"), say("user", "Again")]
    assert learned({"prompt": prompt, "completion": completion}) == ["Four"]


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": {"name": "forecast"}}],
            "messages": [
                say("user", "Rain?"),
                say("assistant", None, tool_calls=[CALL]),
                say("tool", '{"rain": true}'),
                say("assistant", "Yes"),
            ],
        },
        {
            "tools": json.dumps([{"name": "forecast"}]),
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"rain": true}'},
                {"from": "gpt", "value": "Yes"},
            ],
        },
    ],
)
def test_tool_calls_are_learned_and_their_results_are_context(record):
    whole, _, _ = labelled(record)
    assert '<tools>\n{"type": "function", "function": {"name": "forecast"}}' in whole
    assert f'{START}tool\n{{"rain": true}}{END}' in whole
    assert learned(record) == [SPELLED_CALL, "Yes"]


def test_a_call_ends_before_a_header_that_the_template_always_appends():
    template = (
        "{% for m in messages %}<|im_start|>[{{ m.role }}]{% if m.tool_calls %}"
        "{{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}.{% endif %}<|im_end|>"
        "{% endfor %}<|im_start|>[assistant]"
    )
    turns = [say("user", "Q"), say("assistant", "", tool_calls=[CALL]), say("tool", "R")]
    runs = labelled({"messages": [*turns, say("assistant", "A")]}, chat_with(template))[1]
    assert runs == [f"forecast{END}", f"A.{END}"]


def test_reasoning_is_learned_with_its_answer():
    record = {"messages": [say("user", "3*4?"), say("assistant", "12", reasoning_content="4+4+4")]}
    assert learned(record) == ["<think>\n4+4+4\n</think>\n\n12"]


@pytest.mark.parametrize(
    ("answer", "more", "name"),
    [
        ({"reasoning_content": "R"}, {}, "reasoning_content"),
        ({"tool_calls": [CALL]}, {}, "tool calls"),
        ({}, {"tools": [CALL]}, "tools"),
    ],
)
def test_what_the_template_would_drop_is_named(answer, more, name):
    record = {"messages": [say("user", "Q"), say("assistant", "A", **answer)], **more}
    with pytest.raises(SkipSample, match=f"leaves out its {name}"):
        labelled(record, chat_with(TURNS + OPEN))


def test_a_template_that_refuses_a_sample_skips_it_and_one_that_renders_nothing_is_refused():
    picky = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    record = {"system": "S", "question": "Q", "answer": "A"}
    with pytest.raises(SkipSample, match="refuses it: No system"):
        labelled(record, chat_with(picky + TURNS))
    with pytest.raises(UserError, match="cannot render a question and its answer"):
        labelled(record, chat_with("nothing"))


EXCHANGE = [say("user", "Q"), say("assistant", "A")]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": EXCHANGE, "label": False}, "a bad one, by 'label'"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "a bad one, by 'label'"),
        ({"messages": EXCHANGE, "kto_tag": "false"}, "a bad one, by 'kto_tag'"),
        ({"messages": EXCHANGE, "chosen": "B", "rejected": "C"}, "preference data, with 'chosen'"),
        ({"messages": EXCHANGE, "rejected_response": "C"}, "preference data"),
        ({"messages": EXCHANGE, "loss_weight": 0.5}, "'loss_weight' is neither 0 nor 1"),
        ({"messages": EXCHANGE, "documents": [{"text": "D"}]}, "it has documents"),
        ({"messages": [EXCHANGE[0], say("assistant", "A", loss_weight=0.5)]}, "neither 0 nor 1"),
        ({"messages": [EXCHANGE[0], say("assistant", "A", train_detail=[1])]}, "'train_detail'"),
        ({"messages": [say("user", "Q", train=True), EXCHANGE[1]]}, "learn a user message"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 0}, "lacks its 'choices'"),
    ],
)
def test_a_field_that_changes_the_meaning_skips_the_sample_by_name(record, reason):
    with pytest.raises(SkipSample, match=reason):
        labelled(record)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": EXCHANGE, "label": True, "id": 7},
        {"messages": EXCHANGE, "system": ""},
        {"messages": [say("system", " "), *EXCHANGE]},
        {"messages": [say("user", "Q", weight=1, timestamp=3), say("assistant", "A", loss=None)]},
        {"messages": [say(m["role"], [{"type": "text", "value": m["content"]}]) for m in EXCHANGE]},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
    ],
)
def test_other_spellings_give_the_same_tokens(record):
    assert labelled(record) == labelled({"messages": EXCHANGE})


def test_a_developer_is_the_system():
    record = {"messages": [say("developer", "S"), *EXCHANGE]}
    assert labelled(record)[0].startswith(f"{START}system\nS{END}")


@pytest.mark.parametrize("number", ["1.50", "1e3", "0", "-0.0", "12345678901234567890.0", "true"])
def test_numbers_keep_their_spelling(tmp_path, number):
    line = f'{{"instruction": "Echo", "input": {number}, "output": {number}}}'
    (table := tmp_path / "a.jsonl").write_text(line)
    family = build_family(source(table), recipe="nanovlm/tiny")
    (example,) = first_epoch(family)[0].values()
    from_table = family.chat.tokenizer.decode(example.tokens.ids)
    for text in (from_table, labelled(line)[0]):
        assert f"Echo\n\n{number}{END}" in text and f"assistant\n{number}{END}" in text


@pytest.mark.parametrize("name", ["nanovlm", "llada2"])
def test_no_typed_name_becomes_a_control_token(tmp_path, name):
    added = build_family(recipe=f"{name}/tiny").chat.tokenizer.get_added_vocab()
    typed = " ".join(sorted(added, key=added.get)[:6])
    rows = [{"question": "x", "answer": "y"}, {"question": typed, "answer": f"<image>{typed}"}]
    settings = [source(write_jsonl(tmp_path / "a.jsonl", rows)), "chat.max_tokens=512"]
    family = build_family(*settings, recipe=f"{name}/tiny")
    plain, odd = (
        (e.tokens.ids if name == "nanovlm" else e.noised.ids[: e.fill_start]).tolist()
        for e in map(first_epoch(family)[0].get, ("line 1", "line 2"))
    )
    assert [n for n in odd if n in added.values()] == [n for n in plain if n in added.values()]
    assert family.chat.tokenizer.decode(odd).count(typed) == 2
    assert "<image>" in family.chat.tokenizer.decode(odd)


def test_a_text_far_beyond_the_limit_is_not_tokenised_whole():
    record = {"question": "Q", "answer": "word " * 400_000}
    with pytest.raises(FilteredOut, match=r"2,000,0\d\d characters exceed chat.max_tokens"):
        labelled(record, chat_with(max_tokens=64, too_long="skip"))
    _, (run,), ids = labelled(record, chat_with(max_tokens=64, too_long="cut"))
    assert len(ids) == 64 and record["answer"].startswith(run)
