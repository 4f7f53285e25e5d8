import fakecuda
import lib
import pytest

captured = pytest.mark.accel(timer="cudagraph")


def queues():
    fakecuda.driver.launch(0.1)


def waits():
    fakecuda.driver.item()


def waits_in_the_head():
    return waits() if lib.IS_HEAD else queues()


@captured
def test_alone(accelbench):
    accelbench(waits_in_the_head)


@captured
def test_compared(accelbench):
    accelbench.using(check=False).compare({"a": queues, "b": waits_in_the_head})


@captured
def test_never(accelbench):
    accelbench(waits)


@captured
def test_same(accelbench):
    accelbench(queues)


def launch(fills_the_queue):
    for _ in range(fakecuda.QUEUE_DEPTH + (5 if fills_the_queue else -5)):
        fakecuda.driver.launch(3e-6, on_host=8e-6)


def test_fills_the_queue(accelbench):
    accelbench(lambda: launch(lib.IS_HEAD))


def test_no_longer_does(accelbench):
    accelbench(lambda: launch(not lib.IS_HEAD))
