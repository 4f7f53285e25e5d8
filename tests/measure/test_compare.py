def test_implementations_take_turns_and_get_a_row_each(run):
    ran = run(
        """
        def test_a(accelbench):
            order = []
            def costing(seconds): return lambda x: order.append(seconds) or spend(seconds) or x + 1
            measured = accelbench.compare({"slow": costing(0.004), "fast": costing(0.001)}, torch.ones(2))
            assert measured["slow"].speedup == 1
            assert (measured["fast"].speedup, *measured["fast"].speedup_interval) == pytest.approx((4, 4, 4))
            assert set(order[-2:]) == set(order[-4:-2]) == {0.004, 0.001}
        """,
        "--benchmark-timer=scripted.clock",
    ).passes(1)
    names = [row["fullname"] for row in ran.rows.values()]
    assert names == [f"test_it.py::test_a[cpu-fwd-fp32-eager]::{key}" for key in ("slow", "fast")]


def test_one_that_fails_or_skips_loses_only_its_own_row(run):
    ran = run("""
        import itertools
        def absent(x): pytest.skip("not installed")
        def test_fails(accelbench):
            calls = itertools.count()
            def late(x):
                assert next(calls) < 8, "late failure"
                return x.sin()
            accelbench.compare({"a": torch.sin, "wrong": torch.cos, "late": late, "b": torch.sin}, torch.ones(2))
        def test_skips(accelbench):
            measured = accelbench.compare({"absent": absent, "a": torch.sin}, torch.ones(2))
            assert list(measured) == ["a"] and measured["a"].speedup is None
        def test_all_skip(accelbench): accelbench.compare({"absent": absent}, torch.ones(2))
    """)
    ran.fails("test_fails", "disagrees with 'a'", "In the implementation 'wrong'", "'late' failed too")
    assert list(ran.outcomes().values()) == ["failure", "passed", "skipped"]
    assert [name.partition("::")[2] for name in ran.rows] == ["a", "b", "a"]
    assert "::absent was skipped: not installed" in ran.output


def test_modules_get_the_first_ones_or_the_references_weights(run):
    run("""
        @pytest.mark.accel(mode="fwd_bwd", compile=["eager", "aot_eager"])
        @pytest.mark.parametrize("with_reference", [False, True])
        def test_a(accelbench, with_reference):
            first, second, reference = (torch.nn.Linear(4, 4) for _ in range(3))
            before, x = second.weight.clone(), torch.randn(4)
            training = accelbench.using(optimizer=lambda each: torch.optim.SGD(each, 0.1))
            measured = training.using(reference=reference if with_reference else None).compare({"a": first, "b": second}, x)
            torch.testing.assert_close(measured["b"].output, (reference if with_reference else first)(x))
            assert second.weight.equal(before) and measured["a"].counts == measured["b"].counts
    """).passes(4)
