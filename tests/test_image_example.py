import re

from helpers import TESTS, run_script


def test_the_example_learns():
    example = TESTS.parent / "examples" / "image_classification.py"
    output = run_script("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", example)
    accuracies = [float(each) for each in re.findall(r"test accuracy (\S+)", output)]
    assert len(accuracies) == 5
    # Guessing gets a third.
    assert accuracies[-1] > 0.9
