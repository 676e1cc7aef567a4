import numpy as np

from ocl_recur.metrics.concept_differences import bin_by_quantiles, compare_concepts
from ocl_recur.metrics.encoding import encode_column


def test_compare_concepts_reports_only_what_changed():
    rng = np.random.default_rng(0)
    concept, X = np.arange(5).repeat(1000), rng.normal(size=(5000, 4))
    X[concept == 1, 2] += 1.5
    y = np.where(concept == 2, X[:, 0] < 0, X[:, 0] > 0) | ((concept == 3) & (rng.random(5000) < 0.5))
    features = {f"x{i}": bin_by_quantiles(column) for i, column in enumerate(X.T)}
    differences = {
        difference.concepts: difference
        for difference in compare_concepts(encode_column(concept), encode_column(y), features, np.arange(5000))
    }

    def get_reported_names(pair):
        return [
            {item[0] for item in items}
            for items in (differences[pair].labels, differences[pair].inputs, differences[pair].rule)
        ]

    assert get_reported_names((0, 1)) == [set(), {"x2"}, set()]
    assert get_reported_names((0, 2)) == [set(), set(), {"x0"}]
    assert get_reported_names((0, 3))[:2] == [{False, True}, set()]
    assert get_reported_names((0, 4)) == [set(), set(), set()]


def test_compare_concepts_with_many_concepts_and_features():
    rng, concept = np.random.default_rng(0), np.arange(4000) % 8
    features = {f"x{i}": bin_by_quantiles(rng.normal(size=4000) + 3 * (concept == 7) * (i == 39)) for i in range(40)}
    differences = compare_concepts(
        encode_column((7 - concept).tolist()), encode_column(np.zeros(4000)), features, np.arange(4000)
    )
    assert [difference.inputs[0][0] for difference in differences[:7]] == ["x39"] * 7
