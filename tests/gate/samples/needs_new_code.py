def test_new(benchmark):
    import added  # noqa: F401

    benchmark.pedantic(int)
