"""For use inside a training script. torch is imported only when it is needed."""
