"""The second stage: a detector without proposals, which learns from the first stage's boxes."""
