"""A frozen encoder is most of an update's work, so each augmented frame is encoded once and used many times."""
