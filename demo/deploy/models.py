"""The files of a converted model that go to the Hub: all that loading reads, and nothing else in its folder."""

import re
from pathlib import Path

from core import UserError
from core.models.spec import PairSpec
from core.models.store.prepare import prepare_pair
from core.models.store.source import Source, read_json
from core.progress import Report
from demo.deploy.bundle import TAG

DATA = (
    r"openvino_[^/]*\.(xml|bin|json)|(generation_|tokenizer_)?config\.json|merges\.txt|vocab\.\w+"
    r"|(tokenizer|added_tokens|special_tokens_map|chat_template)\.json|[^/]*\.(jinja|model|tiktoken)"
)
MODEL_FILE = re.compile(rf"{DATA}|[^/]*\.py")


def convert(spec: PairSpec, report: Report) -> list[dict[str, Path | bytes]]:
    """The files of the target, and of the draft if there is one."""
    prepared = prepare_pair(spec, report)
    return [_converted(source) for source in (prepared.target, prepared.draft) if source]


def _converted(source: Source) -> dict[str, Path | bytes]:
    name = Path(source.name).name
    card = f"---\ntags: [{TAG}, openvino]\n---\n\n{name}, converted by Draftrace. Its own licence applies.\n"
    data = [file for file in source.folder.iterdir() if re.fullmatch(DATA, file.name) and file.suffix != ".py"]
    files = {file.name: file for file in sorted({*data, *_own_code(source.folder)})}
    if source.generation_file.name != "config.json":  # the original's, where an earlier conversion lost its own
        files["generation_config.json"] = source.generation_file
    return {"README.md": card.encode(), **files}


def _own_code(folder: Path) -> list[Path]:
    """The modules that the configuration names, and those that they import. A training script beside them stays."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = []
    for file in filter(Path.exists, (folder / "config.json", folder / "tokenizer_config.json")):
        named = read_json(file).get("auto_map") or {}
        for each in named.values() if isinstance(named, dict) else [named]:
            classes += each if isinstance(each, list) else [each]
    # A class may also lie in another repository, as OWNER/NAME--module.Class.
    modules = [folder / f"{name.partition('.')[0]}.py" for name in classes if name and "/" not in name]
    modules = [module for module in modules if module.is_file()]
    try:
        return [*modules, *(Path(file) for module in modules for file in get_relative_import_files(module))]
    except OSError as error:
        raise UserError(f"The model's code imports {error.filename}, which is missing. Download it again.") from None
