"""A frozen encoder is most of an update's work, so each augmented image is encoded once and used many times.

- `schedule.py` decides which samples each training step uses. A sample is a timestep with an augmentation.
- `features.py` returns their features. On a cache miss, it augments the images (`../augmentation.py`) and encodes them.
- `prefetch.py` encodes the samples of later steps ahead, on the cores that training leaves free.
- `cache.py` stores the features on the training device, quantized to 8 bits.

Only the frozen backbone's output is cached. The keypoint layers that read it (`policy/frozen.py`) run at every step.
"""
