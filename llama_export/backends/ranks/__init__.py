"""A split model, with a process for each rank, behind the step protocol.

Tensors pass between the ranks through NCCL or gloo. All that passes between them and us is each call and its result.
"""
