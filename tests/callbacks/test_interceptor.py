import itertools

import pytest

from fulgurite.callbacks.interceptor import Interceptor


class Owner:
    def transfer(self, batch):
        return batch


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_a_stack_comes_off_in_any_order(order):
    owner = Owner()
    stack = {name: Interceptor(owner, "transfer", lambda _, text, name=name: text + name) for name in "abc"}
    for name in order:
        assert owner.transfer("") == "".join(stack)
        stack.pop(name).remove()
    assert vars(owner) == {}


def test_other_wrappers_are_left_in_place():
    owner = Owner()
    owner.transfer = lambda batch: batch + "under"
    interceptor = Interceptor(owner, "transfer", lambda _, text: text + " ours")
    owner.transfer = lambda batch: interceptor(batch) + " over"
    assert owner.transfer("") == "under ours over"
    interceptor.remove()
    assert owner.transfer("") == "under over"
