"""GPT-2's blocks, against the `transformers` library's."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from tasks import valve_log
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

import stitchrl
from stitchrl import StitchError
from stitchrl.nets.gpt2 import load_gpt2
from stitchrl.nets.heads import Categorical
from stitchrl.nets.transformer import Transformer, TransformerConfig
from stitchrl.policy.actor import Sizes, Step
from stitchrl.policy.elastic import ElasticActor, ElasticConfig

REAL = "openai-community/gpt2"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=16, n_embd=16, n_head=2, n_layer=3))
    for parameter in model.parameters():  # or norms and biases would all be alike
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return str(folder)


def make(source, **settings):
    config = TransformerConfig(**{"pretrained": source, "layers": 2, "width": 16, "heads": 2} | settings)
    return Transformer(config, observations=3, head=Categorical(2), horizon=9).eval()


def assert_same_outputs(source, **settings):
    torch.manual_seed(0)
    ours = make(source, **settings)
    load_gpt2(ours, source)
    theirs = GPT2Model.from_pretrained(source, n_layer=len(ours.blocks)).eval()
    tokens, visible = torch.randn(2, 9, theirs.config.n_embd), torch.ones(9, 9, dtype=torch.bool).tril()
    with torch.no_grad():
        expected = theirs(inputs_embeds=tokens - theirs.wpe.weight[:9]).last_hidden_state
    with torch.inference_mode():
        assert_close(ours(tokens, visible, outputs=9), expected, atol=2e-4, rtol=1e-4)
    mixed = ours.train()(tokens, visible, outputs=4)
    assert (mixed - expected[:, -4:]).norm() < 0.05 * expected[:, -4:].norm()


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_local_gpt2(tiny, layers):
    assert_same_outputs(tiny, layers=layers)


def test_a_transformer_that_starts_afresh_in_a_resumed_run_starts_from_gpt2(tiny, tmp_path):
    data, settings = valve_log("continuous", steps=60), dict(pretrained=tiny, width=16, lr=1e-9, quiet=True)
    first, extended = (
        stitchrl.train(data, "qedt", steps=steps, out=tmp_path, **settings) for steps in (1, 2)
    )
    assert_close(extended.actor.transformer.blocks.state_dict(), first.actor.transformer.blocks.state_dict())


def test_the_real_gpt2():
    try:
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(REAL, name)
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert_same_outputs(REAL, layers=4, width=768, heads=12)


def test_the_streaming_search_runs_these_blocks(tiny):
    torch.manual_seed(0)
    config = ElasticConfig(pretrained=tiny, layers=3, width=16, heads=2, context=6, history=6)
    actor = ElasticActor(Sizes(observations=4, actions=3, discrete=False, horizon=9), config).eval()
    load_gpt2(actor.transformer, tiny)
    actor.requires_grad_(False).choose = lambda outputs, allowed: outputs
    observations, actions, times = torch.randn(2, 6, 4), torch.randn(2, 6, 3), torch.arange(6).expand(2, 6)
    memory, outputs, to_go = actor.initial_memory(2), [], []
    for now in range(6):
        step = Step(
            observations[:, now], actions[:, now - 1], torch.zeros(2), times[:, now], None, torch.rand(2, 1)
        )
        output, memory = actor.act(step, memory)
        outputs.append(output)
        to_go.append((memory["return"] - actor.returns.middle) / actor.returns.radius)
    whole = actor(observations, torch.stack(to_go, 1), actions, times)[1]
    assert_close(torch.stack(outputs, 1), actor.action_head(whole), atol=1e-4, rtol=0)


def test_making_a_transformer_fetches_nothing(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: 1 / 0)
    transformer = make("nobody/nothing")
    assert transformer.state_dict().keys() == make(None, pre_norm=True).state_dict().keys()
    with pytest.raises(
        StitchError, match=r"not a folder, and the Hugging Face hub did not give its config\.json"
    ):
        load_gpt2(transformer, "nobody/nothing")


@pytest.mark.parametrize("settings", [{"width": 32}, {"heads": 4}, {"layers": 4}], ids=str)
def test_other_sizes_are_refused(tiny, settings):
    with pytest.raises(StitchError, match="needs width=16, heads=2 and at most layers=3"):
        load_gpt2(make(tiny, **settings), tiny)


def test_other_models_are_refused(tiny, tmp_path):
    with pytest.raises(StitchError, match="pre_norm=True"):
        load_gpt2(make(None), tiny)
    folder = shutil.copytree(tiny, tmp_path / "model")
    config, transformer = json.loads((folder / "config.json").read_text()), make(tiny, layers=4)
    before = {name: tensor.clone() for name, tensor in transformer.state_dict().items()}

    def assert_refused(message, **changes):
        (folder / "config.json").write_text(json.dumps(config | {"n_layer": 4} | changes))
        with pytest.raises(StitchError, match=message):
            load_gpt2(transformer, str(folder))

    assert_refused("'bert' model", model_type="bert")
    assert_refused("activation_function='relu'", activation_function="relu")
    assert_refused(r"not a whole GPT-2.*h\.3")
    (folder / "model.safetensors").write_bytes(b"cut")
    assert_refused("damaged")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(r"has no model\.safetensors")
    assert_close(transformer.state_dict(), before)
