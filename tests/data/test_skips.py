import pickle

from tests.helpers import build_family, build_planner
from tests.text_helpers import source, write_jsonl


def test_a_fault_is_told_from_a_filter_whatever_its_message_says(tmp_path):
    rows = [{"question": "a" * 200, "answer": "b"}, {"chat.max_tokens": 1}]
    table = write_jsonl(tmp_path / "a.jsonl", rows)
    family = build_family(source(table), "chat.max_tokens=64", recipe="llada2/tiny")

    def faults():
        skipped = pickle.loads(pickle.dumps(build_planner(family).survey(2).skipped))
        assert all("chat.max_tokens" in skip.reason for skip in skipped)
        return {skip.key: skip.is_faulty for skip in skipped}

    assert faults() == {"line 1": False, "line 2": True}
