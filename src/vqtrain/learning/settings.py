"""The hyperparameters of the learning method that are not flags. `method.py` lists the parts that use them.

The model's sizes are defined next to its layers, in `policy/`, because saved weights depend on them.
"""

# The tokenizer

COMMITMENT_WEIGHT = 5.0
STEPS_BETWEEN_REVIVALS = 20
# Unused codes are revived in this share of phase 1. Later, the decoder would have no time to learn them.
REVIVAL_SHARE = 0.8

# Image augmentation, for a frozen encoder

# Each augmented image is encoded once, and used this many times.
USES_PER_IMAGE = 16
# This share of a fixed camera's images only get different lighting. They teach precision, and the others robustness.
LIGHTING_ONLY_SHARE = 0.5
# The probabilities of added objects and of repainted surfaces, by the camera's mount.
OBJECT_PROBABILITY = {"fixed": 0.7, "moving": 0.3}
PAINT_PROBABILITY = {"fixed": 0.5, "moving": 0.3}
# The standard deviation of a camera shift, as a share of the width. A moving camera is shifted only in evaluation.
CAMERA_SHIFT = {"fixed": 0.012, "moving": 0.006}
# As a share of --policy.state_noise.
FROZEN_KEYPOINT_NOISE = 1 / 3

# The state and the task

# Of a state perturbation, the share that a robot under velocity control should undo within one chunk.
UNDONE_SHARE = 0.7
# This share of the samples has no task. That trains a default vector, from which a fine-tune's new tasks start.
TASK_DROPOUT = 0.1

# Waypoints and retries

# A waypoint stays the target for this share of a chunk after it is reached, while the gripper finishes its move.
WAYPOINT_GRACE = 0.6
# The weight of the loss on each estimator's predicted error, relative to the loss on the waypoint.
CALIBRATION_WEIGHT = 0.02
# Missed grasps are simulated in this interval, given in seconds before the grasp.
RETRY_SECONDS = (1.5, 0.5)
# After a missed grasp, the robot continues for up to this long before it tries again.
EMPTY_HANDED_SECONDS = 1.0

# The history of a policy with a memory

# The standard deviations of the log speed: for a whole history, and from one of its steps to the next.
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

# The outline loss has a single linear layer, whose weights must grow large, so it gets a higher learning rate.
OUTLINE_RATE_FACTOR = 10.0
# An episode has only a few waypoints, so they are easy to memorize.
WAYPOINT_DECAY_FACTOR = 6.0

# Fine-tunes

# New demonstrations make up this share of an epoch, unless each timestep would then be repeated more often than this.
NEW_SHARE = 0.5
MAX_REPEATS = 2
