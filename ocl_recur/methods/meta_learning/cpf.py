"""CPF, the concept profiling framework (Anderson, Koh and Dobbie, 2016)."""

from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.equivalence import ProfilingPool
from ocl_recur.rows import Rows


class CPF(ProfilingPool, tag="cpf"):
    """After a drift, reuses a model that is accurate on the new rows, or equivalent to a model trained on them.

    A stored model is reused if its accuracy on the warning window reaches `similarity`. Otherwise a new model trains on
    the window's even rows, and is compared with the stored models on the odd rows. Equivalent models merge, and rarely
    reused ones are evicted by fading.

    Checked against the authors' code (rand079/CPF: `CPF.java`, `AbstractCPF.java`). Differences:

    - `similarity` is 0.8 instead of 0.95, which no model reaches on a stream with slight label noise.
    - Two models agree when they predict the same class, not whenever both are wrong.
    - The warning window has 40 rows instead of 60, and the default detector is Page-Hinkley.
    - Among the models that reach `similarity`, the most accurate is reused instead of the oldest. Fading is enabled.
    - The rows of a false warning are trained on instead of dropped, and a reused model trains on the warning window.

    Parameters
    ----------
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    similarity
        The accuracy at which a stored model is reused, and the agreement at which two models are merged.
    fade
        The fade points that the chosen concept gains at a drift. Every other concept loses 1, and is evicted at 0.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        detector: object = "page-hinkley",
        zone: int = 40,
        similarity: float = 0.8,
        fade: int = 15,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, detector, zone, similarity, fade, scout)

    def choose(self, zone: Rows) -> None:
        accuracies = self.evaluate_concepts(zone)
        if accuracies.max() >= self.similarity_threshold:
            self.return_to(self.pool[accuracies.argmax()], zone.row[0], accuracy=accuracies.max())
        else:
            self.open_concept(zone.row[0], accuracy=accuracies.max())
            new_concept = self.active_concept
            new_concept.model.partial_fit(zone[::2], self)
            self.evaluate_concepts(zone[1::2], paired_with=new_concept)
            new_concept.model = self.create_model()  # the caller then trains it on the whole window
        self.merge_equivalent_concepts(keep_best_model=False)
        self.fade_inactive_concepts()
