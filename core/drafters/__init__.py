"""Where guesses come from, and the policies that turn them into a round's tree.

To add a drafter, write a file with a subclass of `Drafter`, and give it a line in this table. The
settings, the command line, the page and the record take their choices from here.
"""

from core.drafters.draft_model import DraftModel
from core.drafters.drafter import Drafter
from core.drafters.forced import Forced
from core.drafters.foreign_draft import ForeignDraft
from core.drafters.lookup import Lookup
from core.drafters.prediction import Prediction

DRAFTERS: list[type[Drafter]] = [
    DraftModel,
    ForeignDraft,
    Forced,
    Prediction,
    Lookup,
]
