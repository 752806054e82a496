import threading

from detectors.support.console import noting, say, show


def test_messages_are_noted_and_printed_only_aloud(capsys):
    with noting(aloud=False) as quiet:
        say("a", "b")
        with noting(aloud=True) as loud:
            say("c")
            show("d")
        show("e")
    say("f")
    assert (quiet, loud) == (["a", "b"], ["c"])
    assert capsys.readouterr().err.split() == ["c", "d", "f"]


def test_a_thread_keeps_its_own_notes():
    def other():
        with noting(aloud=False):
            say("theirs")

    with noting(aloud=False) as notes:
        (thread := threading.Thread(target=other)).start()
        thread.join()
        say("ours")
    assert notes == ["ours"]
