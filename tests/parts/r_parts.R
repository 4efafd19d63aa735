# Writes r_parts.json: a synthetic table, and the fits of glmmTMB, pscl and sandwich to it.
# Run it in this directory: Rscript r_parts.R
suppressMessages({library(glmmTMB); library(pscl); library(sandwich); library(jsonlite)})
set.seed(15)
n <- 480
d <- data.frame(x = round(rnorm(n), 3), g = sample(c("a", "b", "c"), n, TRUE), t = round(runif(n, 0.5, 2), 2),
                w = sample(1:3, n, TRUE), site = rep(1:24, each = 20))
u <- rnorm(24, 0, 0.5); v <- rnorm(24, 0, 1.1)
d$y <- rnbinom(n, mu = d$t * exp(1.3 + 0.4 * d$x - 0.5 * (d$g == "b") + u[d$site]), size = ifelse(d$g == "c", 1.5, 4)) *
  rbinom(n, 1, plogis(0.9 + 0.7 * d$x + v[d$site]))
fits <- list()
add <- function(name, formula, options, estimate, se, loglik, mean, ...)
  fits[[name]] <<- list(formula = formula, options = options, coef = unname(estimate), se = unname(se),
                        loglik = as.numeric(loglik), mean = unname(mean[1:5]), ...)
add_tmb <- function(name, options, formula = "y ~ x + g", data = d, ...) {
  m <- glmmTMB(update(as.formula(formula), ~ . + offset(log(t))), data, ...)
  b <- fixef(m); is_modelled <- length(b$disp) > 1
  # glmmTMB models P(y = 0) in a hurdle, and 1 / alpha in nbinom2.
  estimate <- c(b$cond, b$zi * if (is.null(options$hurdle)) 1 else -1,
                if (is_modelled) b$disp * if (options$family == "negbin") -1 else 1)
  se <- sqrt(diag(solve(optimHess(m$fit$par, m$obj$fn, m$obj$gr))))[seq_along(estimate)]
  sds <- unlist(lapply(c(VarCorr(m)$cond, VarCorr(m)$zi), attr, "stddev"))
  add(name, formula, c(options, exposure = "t"), estimate, se, logLik(m), predict(m, type = "response"),
      sd = I(as.numeric(sds)))
}
add_tmb("negbin1", list(family = "negbin1"), family = nbinom1)
add_tmb("inflated_negbin1", list(family = "negbin1", zero_inflation = "~ x"), family = nbinom1, ziformula = ~x)
add_tmb("dispersion", list(family = "negbin", dispersion = "~ g"), family = nbinom2, dispformula = ~g)
add_tmb("inflated_dispersion", list(family = "negbin", zero_inflation = "~ x", dispersion = "~ g"),
        family = nbinom2, ziformula = ~x, dispformula = ~g)
add_tmb("truncated_poisson", list(truncated = TRUE), data = d[d$y > 0, ], family = truncated_poisson)
add_tmb("truncated_dispersion", list(family = "negbin1", truncated = TRUE, dispersion = "~ x"),
        data = d[d$y > 0, ], family = truncated_nbinom1, dispformula = ~x)
add_tmb("inflated_weighted", list(family = "negbin", zero_inflation = "~ x", weights = "w", weight_type = "frequency"),
        data = d[c(1:n, rep(1:n, d$w - 1)), ], family = nbinom2, ziformula = ~x)
mixed <- "y ~ x + g + (1 | site)"
add_tmb("mixed_inflated", list(family = "negbin", zero_inflation = "~ x"), mixed, family = nbinom2, ziformula = ~x)
add_tmb("mixed_dispersion", list(family = "negbin1", dispersion = "~ g"), mixed, family = nbinom1, dispformula = ~g)
add_tmb("mixed_zero_part", list(zero_inflation = "~ x + (1 | site)"), family = poisson, ziformula = ~ x + (1 | site))
add_tmb("mixed_both_parts", list(family = "negbin", zero_inflation = "~ x + (1 | site)"), mixed,
        family = nbinom2, ziformula = ~ x + (1 | site))
add_pscl <- function(name, options, m, with_sandwich)
  add(name, "y ~ x + g", options, coef(m), sqrt(diag(vcov(m))), logLik(m), predict(m),
      hc0 = if (with_sandwich) unname(sqrt(diag(sandwich(m)))) else NA,
      clustered = if (with_sandwich) unname(sqrt(diag(vcovCL(m, d$site, type = "HC0")))) else NA,
      probabilities = unname(predict(m, type = "prob")[1:5, 1:4]))
add_pscl("inflated", list(zero_inflation = "~ x", exposure = "t"),
         zeroinfl(y ~ x + g + offset(log(t)) | x, d, reltol = 1e-14), TRUE)
add_pscl("hurdle", list(hurdle = "~ x + g"), hurdle(y ~ x + g, d, reltol = 1e-14), TRUE)
add_pscl("hurdle_exposure", list(family = "negbin", hurdle = "~ x", exposure = "t"),
         hurdle(y ~ x + g + offset(log(t)) | x + offset(log(t)), d, dist = "negbin", link = "cloglog", reltol = 1e-14), FALSE)
write_json(list(data = as.list(d), fits = fits), "r_parts.json", digits = 9, auto_unbox = TRUE, na = "null")
