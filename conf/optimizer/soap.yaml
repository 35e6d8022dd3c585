# Adam in the eigenbasis of the gradients' covariance, on a step schedule.
name: soap
_target_: opnet.fit.soap.Soap
