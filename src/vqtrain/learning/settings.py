"""The numbers of the learning method that are not flags. `method.py` lists the parts that use them.

The model's own sizes stand beside its layers, in `policy/`, since stored weights depend on them.
"""

# The tokenizer

COMMITMENT_WEIGHT = 5.0
STEPS_BETWEEN_REVIVALS = 20
# Unused codes are revived in this share of phase 1. Later, the decoder would have no time to learn them.
REVIVAL_SHARE = 0.8

# Image augmentation, for a frozen encoder

# Each augmented image is encoded once, and used this many times.
USES_OF_AN_IMAGE = 16
# This share of a fixed camera's images get only another light. They teach precision, and the others robustness.
SHARE_ONLY_RELIT = 0.5
# The probabilities of added objects and of repainted surfaces, by the camera's mount.
OBJECT_PROBABILITY = {"fixed": 0.7, "moving": 0.3}
PAINT_PROBABILITY = {"fixed": 0.5, "moving": 0.3}
# The deviation of a camera shift, as a share of the width. A moving camera is shifted only to test a policy.
CAMERA_SHIFT = {"fixed": 0.012, "moving": 0.006}
# As a share of --policy.state_noise.
FROZEN_KEYPOINT_NOISE = 1 / 3

# The state and the task

# Of a state perturbation, the share that a robot under velocity control should undo within one chunk.
UNDONE_SHARE = 0.7
# This share of the samples goes without its task, which gives a fine-tune's new tasks a vector to start from.
TASK_DROPOUT = 0.1

# Waypoints and retries

# A waypoint stays the target for this share of a chunk after it is reached, while the gripper finishes its move.
WAYPOINT_GRACE = 0.6
# Of learning each estimator's expected error, beside the error itself.
CALIBRATION_WEIGHT = 0.02
# An approach is shown as after a missed grasp from this many seconds before the grasp, to this many.
RETRY_SECONDS = (1.5, 0.5)
# After a missed grasp, the robot goes on for up to this long before it tries again.
EMPTY_HANDED_SECONDS = 1.0

# The history of a policy with a memory

# The deviations of the logarithm of the pace: for a whole history, and from one of its steps to the next.
HISTORY_PACE_SPREAD = 0.15
HISTORY_STEP_SPREAD = 0.3
# This share of the histories begins in mid-task.
HISTORY_LATE_START = 0.15
# In this share, the robot has just stood still, as it does after its task or while a person hesitates.
HISTORY_STANDSTILL = 0.1
# As a share of the state perturbation.
HISTORY_NOISE = 0.5
# The share of the newest state's perturbation that the state one step earlier also has.
HISTORY_PERSISTENCE = 0.7

# The optimizer

# The outline loss has one linear layer, so all of the growth falls on its weights.
OUTLINE_RATE_FACTOR = 10.0
# An episode has only a few waypoints, so they are easy to memorize.
WAYPOINT_DECAY_FACTOR = 6.0

# Fine-tunes

# New demonstrations make up this share of an epoch, unless each timestep would then be repeated more often than this.
NEW_SHARE = 0.5
MOST_REPEATS = 2
