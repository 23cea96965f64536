import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_train.data.records.conversations import Tokens
from ds_train.objectives.next_token import causal_pack
from tests.helpers import ROOT, export, trained_model


def test_stock_transformers_gives_our_logits(tmp_path):
    run, ids = ROOT / "tests/fixtures/v1/text/llada2", np.arange(20)
    out, (family, model) = export(run, tmp_path / "a", format="transformers"), trained_model(run)
    stock, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    pack = causal_pack([Tokens(ids, ids > 0)])._replace(targets=None)
    torch.testing.assert_close(model(pack), stock(pack.ids[None]).logits[0, :-1], atol=1e-5, rtol=0)
    assert AutoTokenizer.from_pretrained(out).get_vocab() == family.chat.tokenizer.get_vocab()
