class Foreign:
    """Another library's tensor: it speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self.__opgraph_device__ = getattr(array, "__opgraph_device__", "gpu")
