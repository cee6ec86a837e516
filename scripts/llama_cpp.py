"""llama.cpp as a decoder for `scripts.against` and `scripts.extraction`, and the GGUF files that it needs.

Build llama-server, llama-quantize and llama-imatrix for this CPU, since conda-forge's have no AVX. Then:

    python -m scripts.llama_cpp SOURCE BIN FOLDER     # llama.cpp's source and programs; FOLDER takes about 6 GB
"""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from core import machine
from core.models.spec import PRESETS
from core.models.store import hub
from core.models.store.prepare import original
from core.progress import silent
from core.prompts import read_prompts

CALIBRATION = Path(__file__).parent / "fitting-prompts.jsonl"  # none of them is benchmarked
CALIBRATION_CHUNKS = 8  # of 512 tokens
DRAFT = "--spec-draft-model {draft} --spec-draft-n-max 3 --spec-draft-p-min 0.6"
LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
MODES = {  # the weights, and the server's flags
    "llama": ("Q4_K_M", ""),
    "llama-draft": ("Q4_K_M", f"--spec-type draft-simple {DRAFT}"),
    "llama-lookup": ("Q4_K_M", f"--spec-type ngram-simple {LOOKUP}"),
    "llama-both": ("Q4_K_M", f"--spec-type ngram-simple,draft-simple {LOOKUP} {DRAFT}"),
    "llama-q8": ("Q8_0", ""),
}


def gguf_file(folder, model, kind):
    return Path(folder) / f"{Path(model).name}-{kind}.gguf"


class LlamaServer:
    """It can't be paused, so each slice of time is a whole answer. The times are its own, without HTTP."""

    def __init__(self, name, given):
        (kind, flags), preset = MODES[name], PRESETS[given.pair]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Mapped weights would count twice in its memory, once they are repacked.
        flags = f"-t {machine.usable_threads()} -c 2048 -np 1 --cache-ram 0 --load-mode none {flags}"
        command = [given.llama_cpp / "llama-server", "-m", gguf_file(given.gguf, preset.target, kind), "--port", port]
        command += [flag.format(draft=gguf_file(given.gguf, preset.draft, "Q8_0")) for flag in flags.split()]
        self.about = f"{kind} {flags}"
        self.process = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
        while not self._is_ready():
            if self.process.poll() is not None:
                sys.exit(f"This failed: {' '.join(map(str, command))}")
            time.sleep(0.5)
        self.advance({"prompt": "Count to ten.", "max_new_tokens": 8})  # a warm-up

    def advance(self, request):
        body = {"messages": [{"role": "user", "content": request["prompt"]}], "max_tokens": request["max_new_tokens"]}
        if "schema" in request:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": request["schema"]}}
        reply = self._client.post("/v1/chat/completions", json=body | {"temperature": 0, "cache_prompt": False})
        reply = reply.raise_for_status().json()
        timings, text = reply["timings"], reply["choices"][0]["message"]["content"]
        first, clock = timings["prompt_ms"] / 1000, (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
        tokens = timings["predicted_n"]
        return {"text": text, "first": first, "at_first": 1, "clock": clock, "tokens": tokens, "ended": True}

    def close(self):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        with suppress(httpx.ConnectError):
            return self._client.get("/health").is_success


def main(source, programs, folder):
    """Files that exist already are kept."""

    def make(file, *command):
        if not file.exists():
            subprocess.run(list(map(str, command)), check=True)
        return file

    Path(folder).mkdir(exist_ok=True)
    preset, convert, quantize = PRESETS["default"], f"{source}/convert_hf_to_gguf.py", f"{programs}/llama-quantize"
    for model, kinds in ((preset.draft, ["Q8_0"]), (preset.target, ["Q4_K_M", "Q8_0"])):
        hub.download(checkpoint := original(model), silent)
        whole = gguf_file(folder, model, "F16")
        make(whole, sys.executable, convert, checkpoint.folder, "--outtype", "f16", "--outfile", whole)
        for kind in kinds:
            make(file := gguf_file(folder, model, kind), quantize, whole, file, kind)

    # An importance matrix changes the accuracy, and not the speed. At 8 bits the activations come sooner.
    text, matrix = Path(folder) / "calibration.txt", gguf_file(folder, preset.target, "imatrix")
    text.write_text("\n\n".join(prompt.text for prompt in read_prompts(CALIBRATION)), "utf-8")
    make(
        matrix,
        f"{programs}/llama-imatrix",
        "-m",
        file,
        "-f",
        text,
        "-o",
        matrix,
        "--chunks",
        CALIBRATION_CHUNKS,
        "--no-ppl",
    )
    calibrated = gguf_file(folder, preset.target, "Q4_K_M-imatrix")
    make(calibrated, quantize, "--imatrix", matrix, whole, calibrated, "Q4_K_M")


if __name__ == "__main__":
    main(*sys.argv[1:])
