"""The real models that tests use. Run as a module, it converts them ahead of time."""

from core.models.spec import PairSpec
from core.models.store import prepare
from core.progress import silent
from tests.toy import EOS, VOCABULARY, byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One model at two precisions: a real pair whose draft is often, but not always, right.
SMALL = {"target": SMOL, "draft": SMOL, "draft_precision": "int4", "max_context": 512}
FULL_PRECISION = {"target": SMOL, "draft": None, "precision": "fp32", "max_context": 256}
GPT2 = {"target": "distilbert/distilgpt2", "draft": "distilbert/distilgpt2", "max_context": 256}
NEOX = {"target": "EleutherAI/pythia-160m", "draft": None, "precision": "fp16", "max_context": 256}


def write_tiny_llama(folder, seed, layers):
    if not (folder / "tokenizer.json").exists():
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=layers,
            num_attention_heads=2,
            max_position_embeddings=512,
            bos_token_id=EOS,
            eos_token_id=EOS,
        )
        model = LlamaForCausalLM(config)
        model.lm_head.weight.data *= 12  # decided opinions, as a trained model has
        model.lm_head.weight.data[127:] = model.lm_head.weight.data[:32] = 0  # printable text, without end
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<eos>").save_pretrained(folder)
    return str(folder)


def run_job_here(job, out, doing, report, model, **arguments):
    """In place of `run_job`, since a child spends ten seconds on its imports."""
    job(model=str(model), out=str(out), **arguments)


if __name__ == "__main__":
    prepare.run_job = run_job_here
    for models in (SMALL, FULL_PRECISION, GPT2, NEOX):
        prepare.prepare_pair(PairSpec(**models), silent, may_fuse=True)
