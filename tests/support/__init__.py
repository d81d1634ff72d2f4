from support.datasets import *  # noqa: F403
from support.models import *  # noqa: F403
from support.runs import *  # noqa: F403
