def test_a(accelbench):
    pass
