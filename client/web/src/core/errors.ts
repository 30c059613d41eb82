/** The errors that the package raises. */

/** Something failed that is no fault of the input. */
export class FedortError extends Error {
  override name = "FedortError";
}

/** The data, a setting or an invitation cannot be used. The message names the cause. */
export class InputError extends FedortError {
  override name = "InputError";
}

/** The run asks for something that this client cannot or will not do. The message names it. */
export class Declined extends InputError {
  override name = "Declined";
}

/** The loss or a weight became NaN or infinite. */
export class DivergedError extends InputError {
  override name = "DivergedError";
}

/** The Worker that holds a device could not be loaded, or has crashed. */
export class WorkerError extends FedortError {}
