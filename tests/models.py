"""The real models that tests use."""

from tests.toy import EOS, VOCABULARY, byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One model at two precisions: a real pair whose draft is often, but not always, right.
SMALL = {"target": SMOL, "draft": SMOL, "draft_precision": "int4", "max_context": 512}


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
