"""The network.

Shapes, here and in the rest of the package, use these letters:

    B  samples              N  observed steps         F  steps with images (N, or 1)
    Q  queries              C  actions in a chunk     L  actions in a sample's window
    A  width of an action   S  width of the state     T  tokens
    G  residual layers      K  codes in a codebook    D  width of a feature vector
    H  image height         W  image width            J  joints in a waypoint

In the shape of a state history, H is its number of steps.
"""
