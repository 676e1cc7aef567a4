"""Components shared by the methods: detectors, meta-features, clusters, model equivalence, ensembles and pools."""
