"""The parts of `EngineClient`: a frontend's links to its engines, and the requests that outlive them."""
