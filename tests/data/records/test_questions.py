from transformers import AutoTokenizer

from ds_train.data.records.chat import Chat
from ds_train.data.records.questions import question_in
from ds_train.recipe.family_schema import ChatSection
from tests.text_helpers import numbered_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}w3 {{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ {'system': 'w4', 'user': 'w1'}.get(m.role, 'w2') }} {{ m.content }} "
    "{{ eos_token }} {% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
)


def test_a_history_with_tools_is_asked_as_transformers_would_ask_it(tmp_path):
    folder = numbered_tokenizer(tmp_path, 20, eos_token=("</s>", 19))
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tools = [{"type": "function", "function": {"name": "w17", "parameters": {}}}]
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": f"w{10 + n}"} for n, role in enumerate(roles)]
    question = question_in({"messages": messages, "tools": tools}, {}, ChatSection(), 0)
    theirs = tokenizer.apply_chat_template(messages[:-1], tools=tools, add_generation_prompt=True)
    ours = Chat(tokenizer, ChatSection()).prompt(question.messages).tolist()
    assert ours == theirs["input_ids"] and 17 in ours and question.answer == "w14"
