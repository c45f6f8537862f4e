from fixed_inductor.patterns import Facts, Match, Op, Rule, Var, Verdict, ops, paths
from fixed_inductor.patterns.rules.cancelled_squares.distances import judge_distance
from fixed_inductor.patterns.rules.cancelled_squares.moments import judge_moments

_SQUARED = Var("squared")


class CancelledSquares(Rule):
    """A variance or a distance is computed as a difference of large squares, whose digits cancel.

    `E[x²] - E[x]²` is noise where the mean is far from 0: in bf16 at 16 standard deviations, and in fp32 at 4096.
    `a² + b² - 2ab` falls below 0 for points that are close, and its root is NaN. At exactly 0, the gradient is.

    ```python
    variance = x.square().mean(-1) - x.mean(-1).square()
    distances = (a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T).sqrt()
    ```

    A covariance counts too, and so do the windows of a pool or a fixed convolution, as in SSIM. The convolution may be
    separable, or take all the moments in one batch.

    **Repair.** A variance is taken about the mean, in fp32. A window's moments are computed in fp32. A distance is 0
    where its square is not above 0, and so is its gradient: only NaNs and infinities change.

    **Left alone.** Moments that are computed in more bits than the data has, or in float64; in fp32, windows, and a
    variance that is clamped, which shows that the short formula was chosen; a distance with no root, or that only
    `argmin` reads; a square that is clamped.
    """

    name = "cancelled-squares"
    advice = "subtract the mean before squaring; under a root, clamp the square to a small positive number"
    pattern = Op(ops.SQRT, _SQUARED) | Op(ops.POW, _SQUARED, 0.5) | Var("moment") - Var("product")

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if "squared" in match:
            return judge_distance(match.root, match["squared"])
        is_aligned = all(map(paths.keeps_elements, match.steps["product"]))
        return judge_moments(match.root, match["moment"], match["product"]) if is_aligned else None
