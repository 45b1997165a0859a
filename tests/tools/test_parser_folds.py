"""The tool that compares parsers over folds."""

import numpy as np
import parser_folds


def test_the_folds_interval_is_paired():
  rng = np.random.default_rng(0)
  base, lead = rng.random(400), rng.normal(0.1, 0.05, 400)
  found = parser_folds.summary(
    {
      "parser": {str(i): {"R": base[i] + lead[i]} for i in range(400)},
      "other": {str(i): {"R": base[i]} for i in reversed(range(400))},
    }
  )["R"]["lead over other"]
  normal = lead.mean() + np.array([-1.96, 1.96]) * lead.std() / 20
  np.testing.assert_allclose(found["interval"], normal, atol=3e-4)
